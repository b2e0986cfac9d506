"""Calibration on Banking77, and the scikit-learn estimators beside their peers."""
