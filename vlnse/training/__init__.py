"""Training a policy into snapshots: imitation plus A2C."""
