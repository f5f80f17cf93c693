"""Works out a new signature: its result types, its errors, and how it is lowered."""
