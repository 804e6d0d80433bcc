"""The task models: `estimators` call `fitting`, whose result is `fitted`."""
