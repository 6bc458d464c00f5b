"""The reinforcement-learning objective and the replay buffer."""
