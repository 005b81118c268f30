"""One thin module per command. Heavy imports wait until the arguments are parsed."""
