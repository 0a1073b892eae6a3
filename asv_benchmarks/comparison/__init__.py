"""The parts of side_by_side.py. They are not in benchmarks/, where asv would import them."""
