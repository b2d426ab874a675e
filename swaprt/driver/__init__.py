"""What happens between calls: their order, recording, planning, and putting a plan in force."""
