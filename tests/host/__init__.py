"""What zerolink_mp promises on the host, beyond what torch.multiprocessing does."""
