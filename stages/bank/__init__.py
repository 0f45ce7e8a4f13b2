"""Looking after a bank: `gc` and `verify`."""
