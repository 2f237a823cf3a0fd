"""What the rewrites of loops share: variables that a loop fills, and where their values go."""
