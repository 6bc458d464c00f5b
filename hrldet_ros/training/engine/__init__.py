"""The loop, optimizer and logging that all trainers share."""
