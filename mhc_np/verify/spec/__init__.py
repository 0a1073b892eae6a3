"""What is verified: the steps, the ops made of them, and the cases that they run on."""
