"""What every pass is made of: the manager, the rewrite driver, the verifier."""
