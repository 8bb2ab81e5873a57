"""Python chooses where in the pool each reason for a fallback is counted, so that order is part of the layout."""

from zerolink_mp._base.extension import lib
from zerolink_mp._memory.fallbacks import Fallback

# Add a new reason at the end. Any other change needs a new ZL_LAYOUT_VERSION.
ORDER = (
    "fork_without_membership device torch_shared file_backed unmovable attribute_dropped cuda_unavailable "
    "cuda_address_kept cuda_no_room cuda_host_wait cuda_not_pinned cuda_through_host cuda_being_written ray_carried "
    "ray_copied bare_dump item_not_pooled standard_primitive cuda_busy pages_kept use_pool_unavailable born_private "
    "array_not_mapped cache_no_room other_pool other_pool_gone torch_loader topic_copied"
)


def test_reasons_keep_their_counters_and_fit_in_the_pool():
    assert [reason.name for reason in Fallback] == ORDER.split()
    assert lib.ZL_FALLBACKS + len(Fallback) <= lib.ZL_COUNTERS
