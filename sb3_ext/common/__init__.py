"""What every agent shares: the collector, action masks, argument checks and safe saving."""
