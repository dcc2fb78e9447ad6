services:
  default:
    image: ubuntu:24.04
    environment:
      - MARKER=from an image
