"""All that a person sees of tmon: the commands and the screens."""
