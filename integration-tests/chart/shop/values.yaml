# 1 or 2. The second version changes, adds and drops something of each kind.
version: 1
