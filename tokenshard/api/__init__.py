"""What users pass in and get back: settings, prompts, results and errors."""
