"""The conventions of other libraries. Nothing here needs those libraries to be installed."""
