"""Other libraries' training loops on a `Pipeline`. Nothing else in swaprt imports them."""
