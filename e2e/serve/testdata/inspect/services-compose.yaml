x-e2b:
  cpu_count: 2
  memory_mb: 1024
services:
  default:
    image: registry.test/busybox:1
    command: sleep 9999
  web:
    image: registry.test/busybox:1
    command: httpd -f -h /tmp
