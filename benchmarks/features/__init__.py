"""Times features through each of their interfaces, on an input and on one ten times as large."""
