"""Training within the service: on request, and from unlabelled data and corrections."""
