export PATH := $(CURDIR)/.tools/bin:$(PATH)

GO_BUILD := CGO_ENABLED=0 go build -trimpath

.PHONY: build
build: ## Build bin/paddock, with the guest agent inside it
	$(GO_BUILD) -ldflags='-s -w' -o internal/guestbin/bin/paddock-guest ./cmd/paddock-guest
	$(GO_BUILD) -o bin/paddock ./cmd/paddock
