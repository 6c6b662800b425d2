"""Works out what a launch script would run. Nothing is run, and the environment is never read."""
