"""Put on PYTHONPATH by the launcher, for its ``sitecustomize``. Never import it."""
