# Scores a dataset with no network. It needs eval-policy.hcl on the nodes, and the host
# volume that that file describes.

variable "image" {
  type        = string
  description = "Pinned by digest: registry.corp.example/evals/NAME@sha256:DIGEST"
}

job "eval" {
  type      = "batch"
  namespace = "eval"

  group "eval" {
    # A second attempt would be a second chance.
    restart {
      attempts = 0
    }
    reschedule {
      attempts = 0
    }

    volume "dataset" {
      type      = "host"
      source    = "dataset"
      read_only = true
    }

    task "score" {
      driver = "paddock"

      volume_mount {
        volume      = "dataset"
        destination = "/data"
        read_only   = true
      }

      config {
        image   = var.image
        command = "sh"
        args    = ["-c", "wc -l /data/*.jsonl"] # your harness goes here
      }

      resources {
        cores  = 1
        memory = 512
      }
    }
  }
}
