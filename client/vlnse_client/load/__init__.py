"""The load tester behind `vlnse-client load`."""
