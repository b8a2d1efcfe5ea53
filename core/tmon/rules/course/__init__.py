"""How the course of a run is judged, from plain numbers. A job's rules and the rules on logs share it."""
