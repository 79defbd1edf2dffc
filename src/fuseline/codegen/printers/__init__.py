"""Write the loop IR out in the language of each platform."""
