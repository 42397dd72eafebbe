.PHONY: all lint
all:
	go build -o worker .

lint:
	go vet .
