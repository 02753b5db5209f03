"""What travels between clients and the service: requests, frames and errors."""
