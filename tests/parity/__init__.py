"""What programs written for torch.multiprocessing rely on. ZEROLINK_TEST_MODULE names the module under test."""
