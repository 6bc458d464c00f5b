"""Camera poses that consumer drones store in stills and in subtitle logs."""
