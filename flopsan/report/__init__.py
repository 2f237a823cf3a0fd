"""Each result in each format. `formats` chooses among a run's; nothing here runs a job."""
