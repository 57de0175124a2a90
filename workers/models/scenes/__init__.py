"""Scene classification on a WRN-50-2 backbone."""
