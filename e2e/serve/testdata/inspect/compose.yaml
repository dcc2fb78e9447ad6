services:
  default:
    build: .
    environment:
      - MARKER=and Compose
