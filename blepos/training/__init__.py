"""Model training. Only this package and `blepos.research` use scikit-learn and SciPy."""
