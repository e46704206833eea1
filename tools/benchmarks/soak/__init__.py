"""What `tools/soak` runs: mixed requests through a graph whose workers keep being killed."""
