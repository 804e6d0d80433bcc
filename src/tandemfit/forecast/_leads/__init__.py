"""The multi-task layer in closed form: what other series and past columns add to a forecast."""
