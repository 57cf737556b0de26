"""The helpers of `sb3_contrib.common.maskable`."""
