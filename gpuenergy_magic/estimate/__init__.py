"""Arrays and a sensor model in, energy and uncertainty out."""
