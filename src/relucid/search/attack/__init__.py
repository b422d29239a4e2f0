"""The search for witnesses. It never proves anything."""
