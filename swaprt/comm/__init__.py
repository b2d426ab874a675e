"""Who is in the job, and how bytes and agreements pass between them."""
