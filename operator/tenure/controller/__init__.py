"""The operator. It never decides who leads."""
