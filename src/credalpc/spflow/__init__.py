"""The files that SPFlow writes."""
