"""The bench for researchers: simulated federations, attacks, reports and the papers' tables."""
