"""From aten ops to instructions. The rules are in `ops`, and what they share in `math`."""
