"""The tables and figures of the paper, each as a list of attacks over one runner."""
