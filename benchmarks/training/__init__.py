"""One training job on several workers with slow links, under Gradwire and under torch's methods."""
