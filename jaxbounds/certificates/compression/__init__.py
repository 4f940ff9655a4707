"""Certificates for one fixed predictor, from any learner, by sample compression."""
