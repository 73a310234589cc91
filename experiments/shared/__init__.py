"""What several experiments need: data, models, training, tables and the command line."""
