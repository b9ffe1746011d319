"""What is known of other libraries' models. Nothing here imports those libraries."""
