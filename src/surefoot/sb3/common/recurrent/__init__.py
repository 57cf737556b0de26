"""The names of `sb3_contrib.common.recurrent`."""
