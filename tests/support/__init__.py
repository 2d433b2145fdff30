"""What the tests share: real programs, a scripted provider and scripted agents."""
